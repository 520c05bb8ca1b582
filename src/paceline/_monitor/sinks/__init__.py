"""Where records end up: the terminal, the log, the dashboard and the exports."""

"""`paceline doctor`: tries what a launch would do on each host, and says what is in the way."""

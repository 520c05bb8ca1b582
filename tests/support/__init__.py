"""What the tests share: ways to start real processes and hosts, small models, and checks."""

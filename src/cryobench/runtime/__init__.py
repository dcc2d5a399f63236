"""What runs a study on a machine: workers, heartbeats and failures; plans, checks and cleaning."""

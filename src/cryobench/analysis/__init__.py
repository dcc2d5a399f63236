"""What is made of finished maps: their accuracy, and their change through time."""

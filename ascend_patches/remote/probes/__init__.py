"""What is asked of the server for each option, and how its answers are judged."""

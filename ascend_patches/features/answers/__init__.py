"""What the front end makes of a request, and of the tokens that come back."""

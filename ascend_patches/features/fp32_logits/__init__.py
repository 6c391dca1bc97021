"""Temperature, bias and penalties in fp32, whatever the model's dtype."""

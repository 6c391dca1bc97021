"""Which tokens may be drawn: top-k, top-p and allowed ids, and the precision that they need."""

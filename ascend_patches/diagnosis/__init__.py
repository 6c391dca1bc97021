"""From a server's log to the patches that cure its errors."""

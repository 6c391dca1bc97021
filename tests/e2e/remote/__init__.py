"""`verify --url`, against real servers on the mocked chip."""

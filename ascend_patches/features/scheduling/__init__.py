"""Where requests start, pause and end: the schedulers, the engine core and the drafters."""

"""The pure step, and the scheduler and the thread that drive it."""

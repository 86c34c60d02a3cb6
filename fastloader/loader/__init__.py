"""From rows to batches on devices. Modules here import JAX and Grain, except `schedule`."""

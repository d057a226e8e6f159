"""What every family is built on: kinds of array, and the run-time settings."""

"""What every family is built on: declaring an operator, kinds of array, and run-time settings."""

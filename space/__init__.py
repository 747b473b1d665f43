"""What can be computed, and how: problems, targets, axes, rules and cost models."""

"""What an inference engine imports. It loads neither Optuna, pandas nor Jinja2."""

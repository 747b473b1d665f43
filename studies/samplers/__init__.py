"""Optuna samplers that choose whole legal configurations."""

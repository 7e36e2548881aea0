"""Ordinary Gymnasium and PettingZoo environments, as chat tasks."""

"""Spending device time where it buys accuracy, and doubting values that history or neighbours contradict."""

"""Teach a trained head some corrections, without its training rows."""

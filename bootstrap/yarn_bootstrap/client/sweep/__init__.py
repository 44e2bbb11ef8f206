"""Tuning: a sweep runs one job many times, as trials with different values of some flags."""

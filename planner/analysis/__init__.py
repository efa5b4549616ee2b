"""The one lifetime analysis: storage, lifetimes, peaks, formulas and fit."""

"""The data that a page's scripts draw from. Only this folder reads a result's `basis`."""

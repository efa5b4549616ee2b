"""The searches for an order and for offsets. They see integers only."""

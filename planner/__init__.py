"""liverange: how much memory a model needs, from the lifetimes of its tensors."""

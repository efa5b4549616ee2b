"""TFLite Micro: the arena that it needs for a .tflite model, and plans that make it smaller."""

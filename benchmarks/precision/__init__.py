"""How far each stage's output in its default precision is from float32's, on the same inputs."""

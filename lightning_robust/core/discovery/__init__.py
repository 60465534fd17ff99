"""Finding out what function a user's step computes, and running that function on other inputs."""

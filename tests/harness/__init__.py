"""What the tests share: the build, daemons, rank processes and the reference."""

"""The kernq daemon. Its public face is the `kernqd` command; nothing here is a library API."""

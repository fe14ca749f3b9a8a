"""LeRobot policies, run by the installed library."""

"""Around a diagnosis: the engines that it runs, and the bundle that it leaves."""

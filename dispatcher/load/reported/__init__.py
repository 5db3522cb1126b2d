"""What backends report of themselves, from a port on their own address."""

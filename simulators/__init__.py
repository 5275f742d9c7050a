"""What each performance simulator asks for and reads. A simulator has one folder, and imports no other's."""

"""Records a torch step's operations, and estimates their time on a GPU."""

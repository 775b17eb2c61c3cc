"""Starting, stopping and following generations, whatever dialect asks."""

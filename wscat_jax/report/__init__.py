"""What people read: the table and the page of one result, and those of many."""

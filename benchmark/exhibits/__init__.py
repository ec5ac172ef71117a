"""What goes into a paper: a table of chosen columns, figures, and single images."""

"""Where each open request runs, and how it goes on when its replica does not. It has no socket and no clock."""

"""`perseus status`: what the ranks of this user's running jobs are doing."""

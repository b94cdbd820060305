"""`perseus report`: a page that says where the time of a timeline's steps goes."""

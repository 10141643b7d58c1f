"""`hwbed explore`: a page in the browser, over the same studies as `hwbed run`. Start at `server`."""

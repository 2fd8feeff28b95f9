"""From a tensor graph to a program of repeated elements, its derivatives and their exact patterns."""

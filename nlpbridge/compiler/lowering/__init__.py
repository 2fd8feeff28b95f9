"""From a tensor graph to a program: linear forms over sets of repeated elements, and stages."""

"""Many items of one problem in one native loop. It only ever finds successes; any other item is left to the caller."""

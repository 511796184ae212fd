"""The issuing side of links: peers, lanes, handles and executors."""

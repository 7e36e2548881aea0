#!/bin/sh
grep ' 5[0-9][0-9]$' access.log | cut -d' ' -f1 | sort | uniq -c | sort -n | tail -n 1 | tr -d ' 0-9' > answer.txt

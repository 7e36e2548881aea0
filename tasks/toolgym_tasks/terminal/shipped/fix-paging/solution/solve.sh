#!/bin/sh
sed -i 's|round(total / size)|-(-total // size)|' paging/counting.py

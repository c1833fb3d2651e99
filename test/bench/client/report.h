/*
 * report.h
 *	  Results as Markdown on stdout, and as tab-separated files.
 */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include "runner.h"

extern void report_comparison(const Result *results, int count, FILE *ratios);
extern void report_sweeps(const Result *results, int count);
extern void report_failures(const Result *results, int count);
extern void write_samples(const Result *results, int count, FILE *out);

#endif /* BENCH_REPORT_H */

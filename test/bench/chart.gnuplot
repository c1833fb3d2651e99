# chart.gnuplot
#	Draws ratios.tsv, in the current directory, as ratios.svg.
#
# Every bar is a speed-up: a rate over the other system's, or its cost over ours.

set datafile separator tab
stats 'ratios.tsv' using 0 skip 1 nooutput
figures = STATS_records

set terminal svg size 1000, 130 + 24 * figures font 'sans-serif,10' background 'white' noenhanced
set output 'ratios.svg'
set label 'Speed of stream_ring, as a multiple of the system in brackets' at screen 0.5, screen 0.98 center
set tmargin 2.5
set lmargin at screen 0.52
set logscale x 2
set xrange [0.25:32]
set format x '%gx'
set yrange [figures - 0.4:-0.6]
set ytics scale 0
set grid xtics linetype 1 linecolor '#dddddd'
set bmargin 4.5
set key at screen 0.5, character 1.2 center horizontal maxrows 1
set style fill solid noborder
set arrow from 1, graph 0 to 1, graph 1 nohead front linecolor '#444444'

missed(speedup, target) = target ne 'nan' && speedup < real(target)

plot 'ratios.tsv' skip 1 \
		using 3:0:(1):3:($0 - 0.3):($0 + 0.3):(missed($3, strcol(4)) ? 0xd55e00 : 0x0072b2) \
			:ytic(strcol(1) . ' [' . strcol(2) . ']') \
		with boxxyerror linecolor rgb variable notitle, \
	keyentry with boxes linecolor '#0072b2' title 'measured', \
	keyentry with boxes linecolor '#d55e00' title 'below target', \
	'ratios.tsv' skip 1 using 4:0 with points pointtype 13 linecolor 'black' title 'target', \
	'ratios.tsv' skip 1 using 5:0 with points pointtype 6 linecolor '#666666' title 'ceiling'

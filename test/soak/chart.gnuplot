# Draws soak.png from the files that "observe" left in the current directory:
# a column per soak, a row per measure.

names = "drop_oldest drop_newest reject budget"
array titles = ["drop_oldest, 32 MB", "drop_newest, 32 MB", "reject, 32 MB", "reject, 690,000 events"]

result(name, field) = word(system("cat " . name . ".result"), field)
samples(name) = name . ".samples"

set terminal pngcairo noenhanced size 1280,780 font "sans,11"
set output "soak.png"
set multiplot layout 3,4 columnsfirst margins 0.06,0.985,0.08,0.94 spacing 0.045,0.06

set style line 1 linecolor "#1f6fb2" linewidth 2
set style line 2 linecolor "#c2410c" linewidth 1.5 dashtype 2
set border 3 linecolor "#666666"
set tics nomirror textcolor "#333333"
set grid ytics linecolor "#dddddd" linetype 1
set key bottom right
set xrange [0:*]
set yrange [0:*]
set offsets 0, 0, graph 0.08, 0

do for [i = 1:words(names)] {
	name = word(names, i)

	set title titles[i] . ": " . result(name, 1) font "sans bold,12"
	unset xlabel
	set ylabel (i == 1 ? "server memory, MB" : "")
	plot samples(name) using 1:($4 / 1024) with lines linestyle 1 notitle

	unset title
	set ylabel (i == 1 ? "backlog, thousand events" : "")
	plot samples(name) using 1:($2 / 1000) with lines linestyle 1 notitle, \
		result(name, 4) / 1000.0 linestyle 2 title "capacity"

	set xlabel "seconds"
	set ylabel (i == 1 ? "delivery age, seconds" : "")
	plot samples(name) using 1:3 with lines linestyle 1 notitle, \
		real(result(name, 2)) linestyle 2 title "predicted"
}
unset multiplot

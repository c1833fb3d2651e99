
=pod

=head1 NAME

StreamRing::Manual - runs the examples on a page of the manual

=head1 SYNOPSIS

  my $page = StreamRing::Manual->new('docs/recipes.md');
  StreamRing::Manual::run(session($node), $page->sql_blocks);
  $node->safe_psql('postgres', $page->sql('rollup'));

=head1 DESCRIPTION

test/t/manual.pl describes what a page may contain.

=over

=cut

package StreamRing::Manual;

use strict;
use warnings;

use Carp;
use PostgreSQL::Test::Utils;
use Test::More;

my $fence = qr/^(?<indent>[ ]*)```(?<language>\w*)\n(?<body>.*?)^\k<indent>```$/ms;
my $hidden = qr/^<!--[ ]sql\n(?<hidden>.*?)^-->$/ms;
my $mark = qr/^[ ]*<!--[ ](?<mark>error|file|name|on)[ ](?<value>[^\n]*?)[ ]-->$/m;

sub new
{
	my ($class, $path) = @_;
	my $text = slurp_file($path);
	my (@blocks, %marks);
	my $previous_end = 0;

	while ($text =~ /$fence|$hidden|$mark/g)
	{
		my %found = %+;
		my ($start, $end) = ($-[0], $+[0]);
		my $adjacent = substr($text, $previous_end, $start - $previous_end) !~ /\S/;
		my $where = "$path:" . (1 + substr($text, 0, $start) =~ tr/\n//);
		$previous_end = $end;

		croak "$where: the comment above belongs to no block" if %marks && !$adjacent;
		if ($found{mark})
		{
			$marks{ $found{mark} } = $found{value};
			next;
		}

		my $language = $found{language} // 'sql';
		my $body = $found{body} // $found{hidden};
		$body =~ s/^$found{indent}//mg if $found{indent};
		$blocks[-1]{shown} = $body
		  if $adjacent && !%marks && $language =~ /^(?:text)?$/ && @blocks;
		push @blocks, { %marks, where => $where, language => $language, body => $body };
		%marks = ();
	}
	return bless { path => $path, blocks => \@blocks, prose => $text =~ s/$fence//gr }, $class;
}

=item $page->blocks, $page->sql_blocks

All the blocks, or those to run: hashes of C<where>, C<language>, C<body>, and
the block's marks.

=cut

sub blocks
{
	my ($self) = @_;
	return @{ $self->{blocks} };
}

sub sql_blocks
{
	my ($self) = @_;
	return grep { $_->{language} eq 'sql' } $self->blocks;
}

=item $page->sql(@names)

The text of the blocks with these names.

=cut

sub sql
{
	my ($self, @names) = @_;
	my %bodies = map { $_->{name} ? ($_->{name} => $_->{body}) : () } $self->sql_blocks;
	return join '', map { $bodies{$_} // croak "$self->{path} has no block named $_" } @names;
}

=item $page->links, $page->anchors

The targets of the page's relative links, and the anchors of its headings.

=cut

sub links
{
	my ($self) = @_;
	return grep { !/^\w+:/ } $self->{prose} =~ /\]\(([^)\s]+)\)/g;
}

sub anchors
{
	my ($self) = @_;
	return map { lc =~ s/[^\w -]//gr =~ tr/ /-/r } $self->{prose} =~ /^#+ (.*)$/mg;
}

=item StreamRing::Manual::run($session, @blocks)

Runs the blocks, and checks each outcome and shown result.  It leaves the
session printing aligned tables.

=cut

sub run
{
	my ($session, @blocks) = @_;

	$session->query("\\pset format aligned\n\\pset tuples_only off");
	_run_block($_, $session) for @blocks;
	return;
}

sub _run_block
{
	my ($block, $session) = @_;
	my $sqlstate = $session->sqlstate($block->{body});

	# psql's own complaints, such as a \gset with no row, have no SQLSTATE.
	my $errors = () =
	  $session->stderr =~ /^(?:ERROR:|invalid command|.* rows? returned for \\gset)/mg;
	is( "$sqlstate, errors: $errors",
		$block->{error} ? "$block->{error}, errors: 1" : '00000, errors: 0',
		"$block->{where} " . ($block->{error} ? 'fails as marked' : 'runs')
	) or diag $session->stderr;
	return unless defined $block->{shown};

	my $printed = $block->{error} ? $session->stderr : $session->stdout;
	ok(shows($block->{shown}, $printed, $block->{error}), "$block->{where} prints what is shown")
	  or diag "shown:\n$block->{shown}printed:\n$printed";
	return;
}

=item StreamRing::Manual::shows($shown, $printed, $anywhere)

Whether the lines shown are the last of those printed, or with C<$anywhere>, any
run of them.

=cut

sub shows
{
	my ($shown, $printed, $anywhere) = @_;
	my $pattern = join '', map { _line_pattern($_) } _significant_lines($shown);
	my $end = $anywhere ? '' : '\z';
	return scalar(join('', map { "$_\n" } _significant_lines($printed)) =~ /^$pattern$end/m);
}

sub _line_pattern
{
	my ($line) = @_;
	return '(?:.*\n)*' if $line eq '...';
	return join('.*', map { quotemeta } split /\.\.\./, $line, -1) . '\n';
}

sub _significant_lines
{
	my ($text) = @_;
	return grep { !/^(?:[-+]*|\(\d+ rows?\))$/ }
	  map { join(' ', split) =~ s/ ?\| ?/|/gr =~ s/ \+$/+/r =~ s/^(-\[ RECORD \d+ \]).*/$1/r } split /\n/, $text;
}

=back

=cut

1;

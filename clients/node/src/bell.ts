/** @internal Where one loop sleeps.  It looks for work just before, so a ring at any other time need not be kept. */
export class Bell {
  private wake: (() => void) | undefined;

  ring(): void {
    this.wake?.();
  }

  wait(seconds?: number): Promise<void> {
    return new Promise((resolve) => {
      const timer = seconds === undefined ? undefined : setTimeout(() => { this.ring(); }, seconds * 1000);
      this.wake = () => {
        this.wake = undefined;
        clearTimeout(timer);
        resolve();
      };
    });
  }
}

/** @internal Seconds, on a clock that nobody sets. */
export function now(): number {
  return performance.now() / 1000;
}

/** @internal Runs `work`, and has SIGTERM and SIGINT call `stop` meanwhile.  The same signal again ends the process. */
export async function untilSignal(stop: () => void, work: () => Promise<unknown>): Promise<void> {
  process.once('SIGTERM', stop).once('SIGINT', stop);
  try {
    await work();
  } finally {
    process.off('SIGTERM', stop).off('SIGINT', stop);
  }
}

/** Small pieces that the toolbar, the dialogs and the side panel share. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { Button } from '@jupyterlab/ui-components';
import * as React from 'react';

import { Reasons, Refusal } from './api';
import { capital } from './format';

export function State({ state }: { state: string }): JSX.Element {
  return (
    <span className="rk-State" data-state={state}>
      {capital(state)}
    </span>
  );
}

export function Bar({ share }: { share: number }): JSX.Element {
  return (
    <span className="rk-Bar" aria-hidden>
      <span style={{ width: `${Math.round(100 * Math.min(1, share))}%` }} />
    </span>
  );
}

export function Action(props: { label: string; run: () => unknown; isMain?: boolean; title?: string }): JSX.Element {
  const className = `rk-Action jp-mod-styled${props.isMain ? ' jp-mod-accept' : ''}`;
  return (
    <Button type="button" className={className} aria-label={props.title} onClick={() => void props.run()}>
      {props.label}
    </Button>
  );
}

export function ReasonList({ reasons }: { reasons: Reasons }): JSX.Element {
  return (
    <ul className="rk-Reasons">
      {Object.entries(reasons).map(([name, why]) => (
        <li key={name}>
          <code>{name}</code> <span className="rk-Faint">{why}</span>
        </li>
      ))}
    </ul>
  );
}

/** Try an action, and if that would lose something, show what and ask. The result is undefined if the user says no. */
export async function askingBeforeLoss<T>(
  verb: string,
  attempt: (force: boolean) => Promise<T>
): Promise<T | undefined> {
  try {
    return await attempt(false);
  } catch (error) {
    if (!(error instanceof Refusal) || !Object.keys(error.skipped).length) {
      throw error;
    }
    const { button } = await showDialog({
      title: `${verb} without these?`,
      body: (
        <div className="rk-Dialog">
          <p>They cannot be kept. Nothing has changed yet.</p>
          <ReasonList reasons={error.skipped} />
        </div>
      ),
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: `${verb} anyway` })],
      defaultButton: 0
    });
    return button.accept ? attempt(true) : undefined;
  }
}

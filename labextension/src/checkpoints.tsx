/** Undoing a cell, saving a checkpoint, and going back to one. */

import { Dialog, InputDialog, showDialog } from '@jupyterlab/apputils';
import { Time } from '@jupyterlab/coreutils';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { messageOf, Reasons } from './api';
import { size } from './format';
import { NotebookKernel } from './kernel';
import { askingBeforeLoss } from './parts';

interface ICheckpoint {
  id: string;
  name: string | null;
  created: number;
  execution_count: number;
  size: number;
  skipped: Reasons;
}

/** Say what is being done until it is done, and then how it went. */
async function perform(kernel: NotebookKernel, doing: string, work: Promise<string | undefined>): Promise<void> {
  const waiting = kernel.status?.state === 'busy' ? ' when the running cells have finished' : '';
  kernel.update({ note: { text: `${doing}${waiting}…`, level: 'info' } });
  try {
    const text = await work;
    kernel.update({ note: text ? { text, level: /It lost|may differ/.test(text) ? 'warning' : 'info' } : null });
  } catch (error) {
    kernel.update({ note: { text: messageOf(error), level: 'warning' } });
  }
}

export function undo(kernel: NotebookKernel): Promise<void> {
  const work = askingBeforeLoss('Undo', force => kernel.act<string>('undo', { force }));
  return perform(kernel, 'Undoing the last cell', work);
}

export async function save(kernel: NotebookKernel): Promise<void> {
  const { value: name } = await InputDialog.getText({
    title: 'Save a checkpoint',
    label: 'Its name. A checkpoint with a name outlives the kernel.',
    okLabel: 'Save'
  });
  if (name !== null) {
    const work = askingBeforeLoss('Save', force => kernel.act<string>('save', { name: name.trim(), force }));
    await perform(kernel, 'Saving the variables', work);
  }
}

export async function goBack(kernel: NotebookKernel): Promise<void> {
  let checkpoints: ICheckpoint[];
  try {
    checkpoints = await kernel.act<ICheckpoint[]>('checkpoints');
  } catch (error) {
    return kernel.update({ note: { text: messageOf(error), level: 'warning' } });
  }
  if (!checkpoints.length) {
    return kernel.update({ note: { text: 'This kernel has no checkpoint yet.', level: 'info' } });
  }
  const { value: checkpoint } = await showDialog({
    title: 'Go back to a checkpoint',
    body: new Checkpoints(checkpoints),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Go back' })]
  });
  if (checkpoint) {
    await perform(kernel, 'Going back', kernel.act<string>('restore', { checkpoint }));
  }
}

class Checkpoints extends ReactWidget {
  constructor(private _checkpoints: ICheckpoint[]) {
    super();
  }

  getValue(): string {
    return this.node.querySelector<HTMLInputElement>('input:checked')!.value;
  }

  protected render(): JSX.Element {
    return (
      <div className="rk-Dialog">
        {this._checkpoints.map((one, index) => {
          const lacking = Object.keys(one.skipped).join(', ');
          return (
            <label key={one.id} className="rk-Checkpoint">
              <input type="radio" name="checkpoint" value={one.id} defaultChecked={!index} autoFocus={!index} />
              <span>
                After cell {one.execution_count} {one.name && <b>{one.name}</b>}
                {lacking && <span className="rk-Problem"> without {lacking}</span>}
              </span>
              <span className="rk-Faint">
                {Time.formatHuman(new Date(one.created * 1000))}, {size(one.size)}
              </span>
            </label>
          );
        })}
        <p className="rk-Faint">The variables go back. Files, and the notebook's cells, stay as they are.</p>
      </div>
    );
  }
}

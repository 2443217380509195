/** The strip above a notebook that says why its kernel waits or has died, and asks what needs an answer. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { closeIcon, ReactWidget, ToolbarButtonComponent, UseSignal } from '@jupyterlab/ui-components';
import * as React from 'react';

import { IStatus } from './api';
import * as format from './format';
import { INote, NotebookKernel } from './kernel';
import { Action } from './parts';
import { decline, rememberedSize, resize, sizeWith } from './size';

export function addBanner(panel: NotebookPanel, kernel: NotebookKernel): void {
  // The header is laid out by its widgets' least heights, and ours depends on how the text wraps.
  const observer = new ResizeObserver(([entry]) => {
    banner.node.style.minHeight = `${Math.ceil(entry.contentRect.height)}px`;
    panel.contentHeader.fit();
  });
  const observe = (node: HTMLElement | null): void => (node ? observer.observe(node) : observer.disconnect());
  const banner = ReactWidget.create(
    <div ref={observe}>
      <UseSignal signal={kernel.changed}>{() => <Lines kernel={kernel} />}</UseSignal>
    </div>
  );
  panel.contentHeader.addWidget(banner);
}

function Line(props: INote & { close?: () => unknown; children?: React.ReactNode }): JSX.Element {
  return (
    <div className="rk-Banner" data-level={props.level} role={props.level === 'error' ? 'alert' : 'status'}>
      <span className="rk-BannerText">{props.text}</span>
      {props.children}
      {props.close && (
        <ToolbarButtonComponent icon={closeIcon} tooltip="Dismiss" onClick={() => void props.close?.()} />
      )}
    </div>
  );
}

function Lines({ kernel }: { kernel: NotebookKernel }): JSX.Element | null {
  const [hasSeenSharing, setHasSeenSharing] = React.useState(false);
  const { status, note, proposal } = kernel;
  if (!status) {
    return null;
  }
  const wanted = rememberedSize(kernel);
  const startUsual = async (): Promise<void> => {
    const { sessionContext } = kernel.context;
    await decline(kernel, wanted!);
    await sessionContext.changeKernel({ name: sessionContext.session?.kernel?.name });
  };
  return (
    <>
      {status.death && <Death kernel={kernel} status={status} death={status.death} />}
      {status.state === 'reconnecting' && <Line level="warning" text={format.EXPLANATIONS.reconnecting} />}
      {status.resizing !== null ? (
        <Line
          level="info"
          text={
            status.resizing ||
            `Resizing${status.state === 'busy' ? ', at the latest when the running cells have finished' : ''}…`
          }
        >
          <Action label="Cancel" run={() => kernel.act('cancel-resize')} />
        </Line>
      ) : (
        ['waiting', 'starting', 'stopped'].includes(status.state) &&
        status.reason && (
          <Line level="info" text={`${format.sentence(status.reason)} ${format.EXPLANATIONS[status.state] ?? ''}`}>
            {status.state === 'waiting' && status.is_pending && wanted && (
              <Action label="Start with the usual size" run={startUsual} />
            )}
          </Line>
        )
      )}
      {status.state === 'dead' && !status.death && status.reason && (
        <Line level="warning" text={format.sentence(status.reason)} />
      )}
      {proposal && (
        <Line
          level="info"
          text={`This notebook asks for ${format.resources(proposal.resources)}${
            proposal.profile ? `, with the profile ${proposal.profile}` : ''
          }. Its kernel has ${format.resources(status.resources)}.`}
        >
          <Action label="Resize" isMain run={() => resize(kernel, proposal)} />
          <Action label="Keep this size" run={() => decline(kernel, proposal)} />
        </Line>
      )}
      {status.shared_with && !hasSeenSharing && (
        <Line
          level="warning"
          text={`This notebook shares the kernel ${status.name}, and all of its variables, with ${status.shared_with}.`}
          close={() => setHasSeenSharing(true)}
        />
      )}
      {note && <Line {...note} close={() => kernel.update({ note: null })} />}
    </>
  );
}

function Death(props: { kernel: NotebookKernel; status: IStatus; death: NonNullable<IStatus['death']> }): JSX.Element {
  const { kernel, status } = props;
  const [cause, isOfMemory, outcome] = props.death;
  const memory = moreMemory(status, cause);
  const seen = (): Promise<unknown> => kernel.act('see-death');
  const giveMore = async (): Promise<void> => {
    await seen();
    await resize(kernel, sizeWith({ ...status.resources, memory }, status.profile));
  };
  // The button takes the place of advice that is meant for programs and commands.
  const text = [
    cause.replace(/ (Ask for more|Reserve some) with memory=.*/, ''),
    outcome ?? 'It is coming back from its last checkpoint…',
    status.state === 'dead' && outcome ? format.EXPLANATIONS.dead : ''
  ];
  return (
    <Line level="error" text={text.join(' ')} close={seen}>
      {isOfMemory && outcome && <Action label={`Give it ${format.size(memory)}`} isMain run={giveMore} />}
    </Line>
  );
}

/** Twice the limit. For a kernel that had none, the power of two above twice what it used. */
function moreMemory(status: IStatus, cause: string): number {
  const used = Number(/it used ([\d.]+) GiB/.exec(cause)?.[1] ?? 0.5);
  return 2 * status.resources.memory || 2 ** Math.ceil(Math.log2(2 * used)) * format.GIB;
}
